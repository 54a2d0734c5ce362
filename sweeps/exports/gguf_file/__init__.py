"""A model as one GGUF file, which llama.cpp and Ollama load, by the makers' `gguf` package."""
