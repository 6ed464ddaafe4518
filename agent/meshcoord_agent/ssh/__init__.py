"""`meshrun --hosts`: a launcher on the user's machine, and its counterpart on each host.

They exchange lines of JSON over ssh, each with a `kind`. Neither is needed once the agents run.
"""
