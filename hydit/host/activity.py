"""The logger for slow, one-time work. The page shows its latest line to whoever is waiting."""

import logging

activity = logging.getLogger("hydit.activity")
