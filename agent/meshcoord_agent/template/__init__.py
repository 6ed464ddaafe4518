"""The code that runs below the agent, in processes that it never shares memory with.

    agent
      template          has imported the framework; lasts as long as the agent
        keeper          one for each generation; everything below it ends with it
          TCPStore      on the first host only
          worker ...
        next keeper     made while that generation trains
          standby ...   has imported the script's other libraries, and will be a worker

Whatever is imported here is in every worker, so these modules keep to the standard library.
"""
