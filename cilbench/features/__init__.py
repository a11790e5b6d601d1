"""The images that methods receive: decoding, batching, resizing and the feature cache."""
