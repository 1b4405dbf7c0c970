"""Plans a device map from one step of the model, run on tensors that have no memory.

The step is recorded once. Each allocation belongs to a part of the model, and each tensor that
enters a part is noted as a possible copy. That gives the peak of any set of parts on one device
without running the model again, so every way to cut it can be compared.
"""
