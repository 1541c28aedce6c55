"""The stopwatch behind the timer hooks, and the report of what staticgraph runs on."""
