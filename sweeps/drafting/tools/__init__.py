"""Reading the configs of other fine-tuning tools: one file for each tool."""
