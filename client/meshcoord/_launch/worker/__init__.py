"""The script that `launch()` runs. It has a folder to itself, as that is put on sys.path."""
