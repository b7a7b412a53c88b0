from vidima.models.cache import CacheEntry
from vidima.models.token import Token
from vidima.models.webhook import Attempt, Message, Webhook

__all__ = ["Attempt", "CacheEntry", "Message", "Token", "Webhook"]
