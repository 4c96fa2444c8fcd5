"""/tokenize and /detokenize."""


def post(server, path, **body):
    return server.http.post(path, json={"model": "llama"} | body).json()


def test_a_round_trip(server):
    tokens = post(server, "/tokenize", content="a 日<|im_end|>")["tokens"]
    assert tokens == [*"a 日".encode(), 258]
    assert post(server, "/detokenize", tokens=tokens) == {"content": "a 日<|im_end|>"}


def test_a_piece_that_is_part_of_a_character_shows_its_bytes(server):
    pieces = post(server, "/tokenize", content="aď", with_pieces=True)["tokens"]
    assert [(token["id"], token["piece"]) for token in pieces] == [
        (97, "a"),
        (196, [196]),
        (143, [143]),
    ]


def test_an_id_outside_the_vocabulary_is_refused(server):
    assert "9999" in post(server, "/detokenize", tokens=[9999])["error"]["message"]
