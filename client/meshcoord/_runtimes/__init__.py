"""A folder for each framework. No other module of ours imports one."""
