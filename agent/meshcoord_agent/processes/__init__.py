"""The processes below the agent, the messages that they exchange with it, and their memory.

    agent
      template          has run the script's first imports; lasts as long as the agent
        keeper          one for each generation; everything below it ends with it
          TCPStore      on the first host only
          worker ...
        next keeper     made while that generation trains
          standby ...   has run the rest of those imports, and will be a worker

What a template imports is in every worker, so these modules keep to the standard library.
"""
