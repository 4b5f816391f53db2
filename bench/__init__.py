"""The benchmarks. Imports point down this list: scripts, reporting, workloads, harness."""
