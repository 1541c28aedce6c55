"""Random Python programs, each run with and without `static_graph`. They use only public API.

`features/` lists the pieces, `writing` composes a program from a seed, `running` runs it both
ways, and `snapshots` says what is compared. `python -m tests.capture.programs` is the long mode.
"""
