#!/bin/sh
# Brings a remote session's files here before spwn commits them. Written by `spwn-env init`.

case ${SPWN_EXEC-} in
    */spwn-env/sessions/*) ;;
    *) exit 0 ;;
esac
PATH=$PATH:$HOME/.local/bin:/opt/homebrew/bin:/usr/local/bin
exec spwn-env remote sync
