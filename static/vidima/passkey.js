// Holds back an approval until the person's authenticator has signed it, then sends it with the assertion.
"use strict";
{
  const bytes = (text) => Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
  const base64url = (buffer) =>
    btoa(String.fromCharCode(...new Uint8Array(buffer))).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  const FAULTS = {
    NotAllowedError: "The passkey did not sign, so nothing was recorded. Try again.",
    TypeError: "The server did not answer, so nothing was recorded. Try again.",
    SecurityError: "Passkeys work on an https address or on localhost, and not at this address.",
  };
  let signing = false;

  async function sign(form, button) {
    // Asked as htmx would ask, so that a sign-in that has ended leads back to this page.
    const headers = { "HX-Request": "true", "HX-Current-URL": location.href };
    const reply = await fetch(form.dataset.challenge, { method: "POST", headers, body: new FormData(form, button) });
    if (reply.headers.has("HX-Redirect")) return location.assign(reply.headers.get("HX-Redirect"));
    if ([403, 404].includes(reply.status)) return location.reload();
    const asked = await reply.json();
    if (asked.refusal) throw new Error(asked.refusal);
    const { rawId, response } = await navigator.credentials.get({
      publicKey: {
        challenge: bytes(asked.challenge),
        rpId: asked.rp_id,
        allowCredentials: asked.credentials.map((id) => ({ type: "public-key", id: bytes(id) })),
        userVerification: "required",
      },
    });
    form.passkey.value = JSON.stringify({
      prepared: asked.prepared,
      credential_id: base64url(rawId),
      authenticator_data: base64url(response.authenticatorData),
      client_data: base64url(response.clientDataJSON),
      signature: base64url(response.signature),
    });
    button.focus();
    button.click();
    form.passkey.value = "";
  }

  async function holdBack(event) {
    const { target: form, submitter } = event;
    if (!form.dataset.challenge || submitter?.value !== "approved" || form.passkey.value) return;
    event.preventDefault();
    event.stopPropagation();
    if (signing) return;
    const fault = document.getElementById("passkey-fault");
    signing = fault.hidden = form.comment.readOnly = true; // the comment is part of what is signed
    try {
      await sign(form, submitter);
    } catch (error) {
      fault.textContent = FAULTS[window.isSecureContext ? error.name : "SecurityError"] ?? error.message;
      fault.hidden = false;
    }
    signing = form.comment.readOnly = false;
  }
  document.addEventListener("submit", holdBack, true);
}
