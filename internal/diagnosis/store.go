package diagnosis

import (
	"fmt"

	"github.com/batchfit/batchfit/internal/observe"
)

const (
	storeDown = "offload_store_down"
	recovers  = "batchfit then recovers by itself. \"batchfit check\" tries the store."
)

// StoreRequest notes a request to the offload store. Writes and reads have a finding each, since a store can deny one and
// allow the other. It lasts until such a request succeeds.
func (e *Engine) StoreRequest(r *observe.StoreRequest) {
	e.mu.Lock()
	defer e.mu.Unlock()
	key := storeDown + " " + string(r.Operation)
	if r.Err == nil || r.Missing {
		e.own.end(key, r.Time)
		return
	}
	title, effect := "The offload store cannot be read", "Consumers get no records of a partition from its next stub on, and no error."
	if r.Operation == observe.StorePut {
		title, effect = "The offload store cannot be written", "A batch with a record to offload gets REQUEST_TIMED_OUT, which producers retry until their own timeout. With acks=0 it is lost."
	}
	e.own.tell(key, condition{Finding: Finding{
		Kind: storeDown, Severity: isError, Title: title, Options: []Option{repairStore()},
		Evidence: fmt.Sprintf("%s The latest cause: %s", effect, cause(r.Err)),
	}}, r.Time)
}

func repairStore() Option {
	return step(inProxy, "restore the offload store, or batchfit's access to it").noting(recovers)
}
