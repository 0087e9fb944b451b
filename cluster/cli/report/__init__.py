"""The HTML report. `uplot/` is the chart library uPlot 1.6.32, unchanged, with its licence."""
