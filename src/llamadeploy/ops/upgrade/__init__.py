"""Moving a deployment to another llama.cpp, only if that is no worse."""
