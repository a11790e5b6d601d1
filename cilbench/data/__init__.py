"""Datasets: the catalog, downloads, the image store, class splits and preprocessing."""
