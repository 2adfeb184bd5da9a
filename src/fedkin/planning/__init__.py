"""Before a run: writing a first config, and checking one."""
