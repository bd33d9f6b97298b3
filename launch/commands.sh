# shellcheck shell=bash
# What the launchers share: errors, options, quoting and the dry run.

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

# usage: parse_options "OPTION..." "SWITCH..." WORDS...
# Sets the variable that each option names, and a switch's to true. An option that ends in + may be repeated, and
# adds to an array. The words after -- go into JOB.
# shellcheck disable=SC2034
parse_options() {
  local _options=" $1 " _switches=" $2 " _name _value
  shift 2
  while (($#)) && [[ $1 != -- ]]; do
    _name=${1%%=*} && _name=${_name#--}
    if [[ $1 == -h || $1 == --help ]]; then
      usage && exit
    elif [[ $1 == --dry-run ]]; then
      DRY_RUN=true
    elif [[ $1 == --* && $_switches == *" ${1#--} "* ]]; then
      printf -v "$_name" true
    elif [[ $1 == --* && ${_options//+/} == *" $_name "* ]]; then
      [[ $1 == *=* ]] || (($# > 1)) || die "$1 needs a value"
      if [[ $1 == *=* ]]; then _value=${1#*=}; else _value=$2 && shift; fi
      if [[ $_options == *" $_name+ "* ]]; then eval "$_name+=(\"\$_value\")"; else printf -v "$_name" %s "$_value"; fi
    else
      die "unknown option $1; arguments for the job go after --"
    fi
    shift
  done
  JOB=("${@:2}")
}

# Prints $PYTHON, else the interpreter of the checkout that holds the folder $1, else python3.
find_python() {
  local own=${1%/*}/.venv/bin/python
  if [[ -n ${PYTHON:-} || ! -x $own ]]; then printf '%s\n' "${PYTHON:-python3}"; else printf '%s\n' "$own"; fi
}
