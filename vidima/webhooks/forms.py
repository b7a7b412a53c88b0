from typing import Any

from django import forms

from vidima.webhooks.outbox import TYPES
from vidima.webhooks.posting import parse
from workflow.definition.loading import newest_flows
from workflow.errors import Refused
from workflow.web.forms.settings import SettingsForm
from workflow.web.statuses import look_of


class WebhookForm(SettingsForm):
    url = forms.CharField(label="URL", max_length=2000, widget=forms.URLInput(attrs={"placeholder": "https://"}))
    events = forms.MultipleChoiceField(
        choices=[(type, look_of(status).word) for status, type in TYPES.items()],
        label="Send when a thread takes this status",
        initial=list(TYPES.values()),
        widget=forms.CheckboxSelectMultiple,
        error_messages={"required": "Choose at least one."},
    )
    flow = forms.ChoiceField(required=False)
    paused = forms.BooleanField(required=False, help_text="Its messages are kept, and none is sent.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The flow that is chosen stays a choice, though its code may no longer be loaded.
        names = sorted({*newest_flows(), self.initial.get("flow", "")} - {""})
        flow: Any = self.fields["flow"]
        flow.choices = [("", "Every flow"), *((name, name) for name in names)]

    def clean_url(self) -> str:
        try:
            return parse(self.cleaned_data["url"]).url
        except Refused as refusal:
            raise forms.ValidationError(str(refusal)) from None
