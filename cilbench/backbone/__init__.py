"""The encoder interface, and the pre-trained ViT with its weights, forward pass and attachments."""
