"""Small libraries that add to the wheel what llama.cpp can do and its server does not offer."""
