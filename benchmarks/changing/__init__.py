"""Programs whose sizes or structure change from call to call."""
