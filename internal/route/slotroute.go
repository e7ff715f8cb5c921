package route

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// noSlot is the slot of the bootstrap address, and of a broker that has none.
const noSlot = -1

// scheme is how slots appear to one client.
type scheme interface {
	// entry returns the slot that the client dialled.
	entry(Hello) (slot int, kind Entry)
	// address returns where the client is told to find a slot.
	address(slot int) (host string, port int)
}

type slotRoute struct {
	*Slots
	scheme

	// These are set by Dial.
	slot    int
	kind    Entry
	reached string
	// variantOf is the client id whose variant was dialled, or nil. Such a broker is believed only for that client id.
	variantOf *string
	// guessed is true if the slot's broker was not known, and any was taken.
	guessed bool

	// inDoubt is true for a guess, from Confirm until the slot's broker is known. Before that, the client may be about to show it.
	inDoubt atomic.Bool
	// differed is true if the latest response with addresses had a variant.
	differed atomic.Bool
}

func (r *slotRoute) Entry() Entry { return r.kind }

func (r *slotRoute) Told() string {
	host, port := r.address(r.slot)
	return JoinAddress(host, int32(port))
}

func (r *slotRoute) Dial(ctx context.Context, hello Hello) (conn *broker.Conn, err error) {
	if r.slot, r.kind = r.entry(hello); r.slot == noSlot {
		conn, err = r.cluster.DialAny(ctx)
	} else if conn = r.dialVariant(ctx, hello); conn == nil {
		conn, err = r.dialTarget(ctx)
	}
	if err == nil {
		r.reached = conn.Address
	}
	return conn, err
}

// dialVariant returns nil unless the client was given another address for the slot, and that responds. The proxy's own
// credentials never go there.
func (r *slotRoute) dialVariant(ctx context.Context, hello Hello) *broker.Conn {
	r.cluster.mu.Lock()
	varies := r.variants.has(r.slot, time.Now())
	r.cluster.mu.Unlock()
	if !varies || r.cluster.dialer.Lends() {
		return nil
	}
	clientID := hello.ClientID()
	r.cluster.mu.Lock()
	v, found := r.variants[variantKey{clientID, r.slot}]
	r.cluster.mu.Unlock()
	if !found {
		return nil
	}
	conn, err := r.cluster.dialer.Dial(ctx, v.address)
	if err == nil {
		r.variantOf = &clientID
	}
	return conn
}

// dialTarget takes any broker if the slot's can be learned only once a client has authenticated, or if only clients' responses
// list it. Where those vary, every broker serves every partition.
func (r *slotRoute) dialTarget(ctx context.Context) (*broker.Conn, error) {
	unlisted := false
	conn, err := r.cluster.dial(ctx, func() (string, error) {
		target := r.targets[r.slot]
		if unlisted = target == "" && r.variants.has(r.slot, time.Now()); target != "" {
			return target, nil
		}
		return "", errors.Join(fmt.Errorf("no broker is known for %s", r.Told()), r.cluster.failure)
	})
	if err != nil && (unlisted || r.cluster.RequiresSASL()) {
		r.guessed = true
		return r.cluster.DialAny(ctx)
	}
	return conn, err
}

// isVariant is true until the proxy's own Metadata has the variant that was dialled, if one was.
func (r *slotRoute) isVariant() bool {
	if r.variantOf == nil {
		return false
	}
	r.cluster.mu.Lock()
	defer r.cluster.mu.Unlock()
	return r.targets[r.slot] != r.reached
}

// NeedsConfirming is false where the probe can ask.
func (r *slotRoute) NeedsConfirming() bool {
	return r.differed.Load() && r.cluster.RequiresSASL() && !r.isVariant()
}

func (r *slotRoute) Unresponsive() {
	if !r.isVariant() {
		r.cluster.dialFailed(r.reached)
	}
}

// Admit keeps nothing of a variant, whose host a client may have chosen.
func (r *slotRoute) Admit(clusterID *string) error {
	if !r.isVariant() {
		return r.cluster.admit(r.reached, clusterID)
	}
	if id, own := limits.KnownClusterID(clusterID), r.cluster.ownID(); id != "" && id != own {
		return anotherCluster(id, own)
	}
	return nil
}

func (r *slotRoute) Confirm(metadata *kmsg.MetadataResponse) error {
	if err := r.Admit(metadata.ClusterID); err != nil {
		return err
	}
	if !r.isVariant() {
		r.cluster.learnIfAuthenticated(metadata)
	}
	if r.inDoubt.Store(r.guessed); r.Misled() {
		return ErrWrongBroker
	}
	return nil
}

func (r *slotRoute) Misled() bool {
	if !r.inDoubt.Load() {
		return false
	}
	r.cluster.mu.Lock()
	defer r.cluster.mu.Unlock()
	switch r.targets[r.slot] {
	case r.reached:
		r.inDoubt.Store(false)
		return false
	case "":
		return !r.variants.has(r.slot, time.Now())
	}
	return true
}

// Rewrite gives a broker without a slot the port 0, since it must never be reached past the proxy.
func (r *slotRoute) Rewrite(clientID string, resp kmsg.Response) bool {
	addresses := protocol.Addresses(resp)
	if len(addresses) == 0 {
		return false
	}
	believed, differs, now := !r.isVariant() || *r.variantOf == clientID, false, time.Now()
	r.cluster.mu.Lock()
	defer r.cluster.mu.Unlock()
	slots := r.slotsFor(addresses)
	for _, a := range addresses {
		slot, ok := slots[a.NodeID]
		if !ok {
			slot = noSlot
		}
		given := JoinAddress(*a.Host, *a.Port)
		differs = differs || given != r.targets[slot]
		if ok && believed && len(*a.Host) <= longestHost && r.variants.note(variantKey{strings.Clone(clientID), slot}, given, r.targets[slot], now) {
			r.cluster.requestProbe()
		}
		host, port := r.address(slot)
		*a.Host, *a.Port = host, int32(port)
	}
	r.differed.Store(differs)
	return true
}
