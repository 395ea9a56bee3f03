"""The executor layers. They know nothing of gRPC, files or Keras."""
