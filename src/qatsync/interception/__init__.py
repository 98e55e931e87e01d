"""Getting between a module and the torch functions that it calls, for capture and runtime alike."""
