"""What joins dqgemm to transformers: the attention hook, and the steps that take a checkpoint into a model."""
