# probe.sh PATH: succeeds once the server gives the known answer. /health says ok to gibberish too.
. /config/ask.sh
if [ -e /config/api-key ] && ! grep -q '^[^#]' /config/api-key; then
    echo "The Secret holds no key, which would leave the server open to all."
    exit 1
fi
for question in /config/question.json /config/question-to-think-about.json; do
    reply=$(ask "$1" --header 'Content-Type: application/json' --data-binary "@$question") || exit 1
    # Only the model's own words: an answer such as 4 is also somewhere in every reply's timings.
    said=$(printf '%s' "$reply" |
        LC_ALL=C grep -oE '"[a-z_]*content":"([^"\\]|\\.)*"|"embedding":\[|"results":\[\{"index":1')
    if printf '%s' "$said" | LC_ALL=C.UTF-8 grep -qiFf /config/answer; then exit 0; fi
    case $reply in *reasoning_content* | *'<think>'*) ;; *) break ;; esac
done
printf 'Wrong answer: %.300s\n' "$reply"
exit 1
