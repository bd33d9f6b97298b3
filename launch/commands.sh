# shellcheck shell=bash
# What the launchers share: errors, quoting and the dry run.

DRY_RUN=false

die() {
  printf 'error: %s\n' "$1" >&2
  exit 2
}

# Prints the comment at the top of the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# Prints its arguments as one line that a POSIX shell reads back as the same words.
quote() {
  local word quoted=() escaped_quote="'\\''"
  for word in "$@"; do
    if [[ $word =~ ^[A-Za-z0-9_@%+=:,./-]+$ ]]; then
      quoted+=("$word")
    else
      quoted+=("'${word//\'/$escaped_quote}'")
    fi
  done
  printf '%s\n' "${quoted[*]}"
}

# Runs a command, or in a dry run prints it.
run() {
  if $DRY_RUN; then quote "$@"; else "$@"; fi
}

require_count() {
  [[ $2 =~ ^[1-9][0-9]*$ ]] || die "$1 must be a whole number above 0, not '$2'"
}

# Sets VALUE from --flag=value or --flag value, and TAKEN to the number of words that this used.
# shellcheck disable=SC2034
read_value() {
  if [[ $1 == *=* ]]; then
    VALUE=${1#*=} TAKEN=1
  else
    (($# > 1)) || die "$1 needs a value"
    VALUE=$2 TAKEN=2
  fi
}

# Prints $PYTHON, else the interpreter of the checkout that holds the folder $1, else python3.
find_python() {
  local own=${1%/*}/.venv/bin/python
  if [[ -n ${PYTHON:-} || ! -x $own ]]; then printf '%s\n' "${PYTHON:-python3}"; else printf '%s\n' "$own"; fi
}
