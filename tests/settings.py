"""The site's settings, with a home that belongs to this run alone."""

import atexit
import os
import shutil
import tempfile

# Nothing of a developer's own installation may reach the tests. DATABASE_URL only names the server.
for _name in [name for name in os.environ if name.startswith(("VIDIMA_", "CELERY_"))]:
    del os.environ[_name]
os.environ["VIDIMA_HOME"] = tempfile.mkdtemp(prefix="vidima-tests-")
atexit.register(shutil.rmtree, os.environ["VIDIMA_HOME"], ignore_errors=True)

from vidima.settings import *  # noqa: E402, F403
from vidima.settings import DATABASES, INSTALLED_APPS  # noqa: E402

INSTALLED_APPS.append("allauth.socialaccount.providers.openid_connect")  # some tests turn single sign-on on

# Or each thread of the live server would leave its connection open.
DATABASES["default"]["CONN_MAX_AGE"] = 0

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # or each test client scans all static files
