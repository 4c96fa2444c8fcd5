"""/v1/realtime: OpenAI's transcription session, with llama.cpp's `final` commit."""
