from django.contrib.auth.views import LoginView
from django.db import transaction
from django.http import HttpResponse
from django.urls import include, path

import vidima
from shop.models import Order


def send_back(request, total):
    order = Order.objects.create(total=total)
    thread_id = vidima.start("returns", {"order": order.id}, by=request.user.get_username())
    transaction.set_rollback("think-again" in request.GET)
    return HttpResponse(thread_id)


urlpatterns = [
    path("door/", LoginView.as_view(), name="sign_in"),
    path("send-back/<int:total>/", send_back),
    path("back-office/flows/", include("vidima.routes")),
]
