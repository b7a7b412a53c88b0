from datetime import timedelta

from django.test import Client

from vidima.models import Token


def test_a_token_is_shown_once_and_works_until_it_is_revoked(person, client_of):
    client = client_of(person("otto", "operator"))
    response = client.post("/tokens/", {"label": "<b>shop</b>", "lifetime": 30})
    token, secret = response.context["made"]
    assert secret in response.text and "no-store" in response["Cache-Control"]
    assert token.expires_at - token.created_at == timedelta(days=30)
    later = client.get("/tokens/").text
    assert secret not in later and "&lt;b&gt;shop" in later

    program = Client(headers={"Authorization": f"Bearer {secret}"})
    assert program.get("/api/v1/threads").status_code == 200
    client.post(f"/tokens/{token.id}/revoke/")
    assert program.get("/api/v1/threads").status_code == 401


def test_only_an_admin_sees_and_revokes_the_tokens_of_others(person, client_of):
    client_of(person("otto", "operator")).post("/tokens/", {"label": "the shop", "lifetime": 0})
    address = f"/tokens/{Token.objects.get(expires_at=None).id}/revoke/"
    other, admin = client_of(person("olga", "operator")), client_of(person("ada", "admin"))
    assert ["the shop" in client.get("/tokens/").text for client in (other, admin)] == [False, True]
    assert [client.post(address).status_code for client in (other, admin)] == [404, 302]
    assert Token.objects.get().revoked_at
