"""Result schema, result files and derived metrics. This package does not import torch."""
