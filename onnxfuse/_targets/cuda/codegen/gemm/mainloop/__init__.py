"""The loops over K. Each is a .cuh and the .py that instantiates it.

A new one also needs a `Mainloop` member, rows in config.py, and a case in the template's `_Emitters`.
"""
