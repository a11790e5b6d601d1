"""Tables and plots built from results and feature arrays. This package does not import torch."""
