package route

import (
	"fmt"
	"testing"
)

func TestSlotsFollowFromNodeIDsAlone(t *testing.T) {
	for want, ids := range map[string][]int32{
		"map[0:0 1:1 2:2]":                 {2, 0, 1},
		"map[1001:31 1002:32 1003:33]":     {1001, 1002, 1003},
		"map[1:1 2:2 98:49 2147483647:65]": {98, 1, 2, 1<<31 - 1},
	} {
		brokers := map[int32]string{}
		for _, id := range ids {
			brokers[id] = "address"
		}
		if got := fmt.Sprint(assignSlots(brokers, 97)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestBrokersBeyondTheRangeGetNoSlot(t *testing.T) {
	if got := fmt.Sprint(assignSlots(map[int32]string{1: "", 3: "", 5: ""}, 2)); got != "map[1:1 3:0]" {
		t.Errorf("got %s", got)
	}
}
