package observe_test

import (
	"strings"
	"testing"

	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestOnlyAStoreAsBatchfitWritesItIsShown(t *testing.T) {
	for _, uri := range []string{"kafka://large/", "s3://bkt/", "s3://bkt/a/b=c/", "file:///var/my%20store/"} {
		k.Equal(t, uri, observe.StoreURI(uri), uri)
	}
	for _, text := range []string{
		"", "secret/", "kafka://large", "kafka://large/\n", "kafka://a/b/", "s3://key:secret@bkt/", "s3://bkt//", "https://host/", "file://host/dir/",
		"file:///a b/", "file:///a/../b/", "file:///a/?secret/", "file:///\x1b/", "file:///" + strings.Repeat("a", observe.MaxText) + "/",
	} {
		k.Equal(t, text, observe.StoreURI(text), "")
	}
}
