package ledger_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestStoreIsBlamedOnlyWhileItIsTheCauseOfAGap(t *testing.T) {
	session, first, second := ledger.New(10).NewSession(), batch(1, 0, 10, 1), batch(1, 10, 10, 2)
	timedOut := errcode.New(kerr.RequestTimedOut.Code, "")
	session.Review(first, &timedOut)
	session.BlameStore(first)
	k.Equal(t, "the next batch", session.IsBehindStoreFailure(second), true)
	k.Equal(t, "the retry", session.IsBehindStoreFailure(first), false)
	session.Review(first, &timedOut)
	k.Equal(t, "once the broker has failed the retry", session.IsBehindStoreFailure(second), false)
	k.Equal(t, "the broker's timeout is for a gap", ledger.IsForGap(&timedOut), false)
}
