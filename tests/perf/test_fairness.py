"""The short form of `python -m perf fairness`."""

from perf.serving.fairness import flood, serve


def test_a_higher_priority_has_its_first_token_within_three_steps_of_a_full_server(server):
    with flood(server, requests=2, samples=128, max_tokens=4000, priority=0):
        assert serve(server, max_tokens=2, priority=1, user="flooder").steps_to_first_token <= 3


def test_beside_a_flood_another_user_gets_its_share(tiny_server):
    with flood(tiny_server, requests=1, samples=120, max_tokens=400):
        assert serve(tiny_server, n=16, max_tokens=30, user="polite").share > 0.35
