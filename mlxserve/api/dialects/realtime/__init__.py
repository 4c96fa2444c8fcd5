"""/v1/realtime: OpenAI's transcription sessions and spoken conversations.

`connection.py` reads the client's events. Audio goes through `audio_input.py`, which finds turns
(`turns.py`) and has them transcribed (`items.py`). A conversation (`conversation.py`) keeps those
in its `history.py`, and answers each with a `response.py`, which is read aloud by `script.py`.
"""
