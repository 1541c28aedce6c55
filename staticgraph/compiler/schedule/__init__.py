"""`Graph -> Schedule`: what is stored, which work shares a kernel, and where values lie."""
