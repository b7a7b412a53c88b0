from vidima.models.cache import CacheEntry
from vidima.models.rate import RateBucket
from vidima.models.token import Token
from vidima.models.webhook import Attempt, Message, Webhook

__all__ = ["Attempt", "CacheEntry", "Message", "RateBucket", "Token", "Webhook"]
