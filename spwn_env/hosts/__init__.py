"""Installed scripts name `spwn_env.hosts.sdk:main`, so that one name stays here."""
