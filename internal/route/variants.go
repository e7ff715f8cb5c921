package route

import (
	"maps"
	"time"
)

const (
	maxVariants = 1024
	// variantLifetime is far above the five minutes after which clients refresh their metadata.
	variantLifetime = time.Hour
)

// variants holds the addresses that clients were given for a slot, where the proxy's own Metadata has another or none.
// WarpStream picks the brokers by client id, and lets that name any host (ws_host_override). Apache Kafka differs only for
// the moment until the next probe. A variant leads only the connections of its own client id.
type variants map[variantKey]variant

type variantKey struct {
	clientID string
	slot     int
}

type variant struct {
	address string
	seenAt  time.Time
}

// note takes the address in a client's response and the slot's own, and reports whether that is a new variant.
func (v variants) note(key variantKey, address, target string, now time.Time) (isNew bool) {
	if address == target {
		delete(v, key)
		return false
	}
	old, known := v[key]
	if !known && len(v) >= maxVariants {
		oldest, at := key, now
		for other, entry := range v {
			if !entry.seenAt.After(at) {
				oldest, at = other, entry.seenAt
			}
		}
		delete(v, oldest)
	}
	v[key] = variant{address, now}
	return old.address != address
}

// has reports whether any client id has a variant for a slot.
func (v variants) has(slot int, now time.Time) (found bool) {
	maps.DeleteFunc(v, func(key variantKey, entry variant) bool {
		expired := now.Sub(entry.seenAt) > variantLifetime
		found = found || key.slot == slot && !expired
		return expired
	})
	return found
}

// retarget drops the variants that a slot's new address has caught up with, and all of them if its broker has moved.
func (v variants) retarget(slot int, address string, moved bool) {
	maps.DeleteFunc(v, func(key variantKey, entry variant) bool {
		return key.slot == slot && (moved || entry.address == address)
	})
}
