"""Why a run takes as long as it does, what would shorten it, and how two runs differ."""
