package observe

import (
	"net/url"
	"path"
	"regexp"
	"strings"
)

// namedStore matches the URI of a topic, or of a bucket with its prefix.
var namedStore = regexp.MustCompile(`^(kafka://[a-zA-Z0-9._-]+|s3://[a-z0-9][a-z0-9.-]+[a-z0-9](/[a-zA-Z0-9._=-]+)*)/$`)

// StoreURI returns the store that a stub names, if that is at most MaxText bytes and as batchfit writes it, and otherwise "".
// Any producer can write a stub, and the rest of a record's value must not be shown.
func StoreURI(text string) string {
	if len(text) > MaxText || !namedStore.MatchString(text) && !isFolderURI(text) {
		return ""
	}
	return strings.Clone(text)
}

func isFolderURI(text string) bool {
	parsed, err := url.Parse(text)
	if err != nil {
		return false
	}
	written := url.URL{Scheme: "file", Path: path.Join("/", parsed.Path)}
	return text == strings.TrimSuffix(written.String(), "/")+"/"
}
