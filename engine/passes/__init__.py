"""The compiler's passes, from graph to graph, and then scheduling and memory planning."""
