"""Importing libraries ahead of the script, so that the script can't tell.

`tracing` imports a module, and notes what that depended on and what it did. `hidden` undoes what
it did, until the script imports the module itself. The other files each cover one thing that an
import can depend on.
"""
