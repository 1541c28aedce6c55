"""The same workloads in staticgraph and in its peers. See docs/benchmarks.md."""
