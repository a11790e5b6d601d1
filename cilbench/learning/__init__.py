"""Components that methods share: the stage, the training loop, losses and classifiers."""
