"""From a micro-batch to its loss: the packed path, and the model's own padded one."""
