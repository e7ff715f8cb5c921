package diagnosis

import (
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds the findings for records that fail because of the proxy itself.

// ownTrouble is the latest of each such cause. A Finding with no Kind is absent.
type ownTrouble struct{ journal, longRequest Finding }

// Journal notes why the journal takes no pieces, or with nil that it does.
func (e *Engine) Journal(trouble error, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.own.journal = (Finding{}); trouble != nil {
		e.own.journal = Finding{
			Kind: "journal_down", Severity: isError, Title: "The journal cannot be written", LastSeen: now,
			Evidence: fmt.Sprintf("Oversized batches of idempotent producers get REQUEST_TIMED_OUT, and are sent again and again. The cause: %s.", observe.Printable(trouble.Error())),
			Remedy:   sentence("remove that cause; batchfit then recovers by itself", "restart it with --state none"),
		}
	}
}

// RequestTooLong notes that a client's connection was closed for a request over --max-client-request.
func (e *Engine) RequestTooLong(who observe.Client, cause error, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.own.longRequest = Finding{
		Kind: "over_max_client_request", Severity: isError, Title: "batchfit closes the connection on large requests", ClientID: observe.Text(who.ID), Address: who.Host, LastSeen: now,
		Evidence: fmt.Sprintf("Their records are not stored. The latest: %s.", observe.Printable(cause.Error())),
		Remedy:   sentence("raise --max-client-request, and the container's memory limit if there is one", "make the producer's requests smaller"),
	}
}

func (t *ownTrouble) findings(now time.Time) (found []Finding) {
	for _, f := range []Finding{t.journal, t.longRequest} {
		if f.Kind != "" && now.Sub(f.LastSeen) < idleAfter {
			found = append(found, f)
		}
	}
	return found
}
